"""The hosts that each ecosystem's name stands for.

The names and hosts are those of github/gh-aw (MIT, copyright GitHub, Inc.), so that its workflows mean the same here.
The registries of Python, npm, Debian and conda are not listed: registries.py learns them.
"""

import re

# Before the bar are the hosts that no other kind of work would ask for, by which `suggest` knows an ecosystem.
_TABLE = """
bazel: releases.bazel.build bcr.bazel.build mirror.bazel.build | blog.bazel.build
chrome: | *.google.com *.googleapis.com *.gvt1.com
clojure: clojars.org |
containers: ghcr.io *.docker.io quay.io | *.docker.com dl.k8s.io gcr.io mcr.microsoft.com pkgs.k8s.io
copilot-vendor: | api.business.githubcopilot.com api.enterprise.githubcopilot.com api.individual.githubcopilot.com
    telemetry.enterprise.githubcopilot.com
dart: pub.dev | pub.dartlang.org storage.googleapis.com
defaults: | api.snapcraft.io archive.ubuntu.com crl.geotrust.com crl.globalsign.com crl.identrust.com crl.sectigo.com
    crl.thawte.com crl.usertrust.com crl.verisign.com crl3.digicert.com crl4.digicert.com crls.ssl.com json-schema.org
    json.schemastore.org keyserver.ubuntu.com ocsp.digicert.com ocsp.geotrust.com ocsp.globalsign.com
    ocsp.identrust.com ocsp.sectigo.com ocsp.ssl.com ocsp.thawte.com ocsp.usertrust.com ocsp.verisign.com
    packagecloud.io packages.cloud.google.com packages.microsoft.com ppa.launchpad.net s.symcb.com s.symcd.com
    security.ubuntu.com ts-crl.ws.symantec.com ts-ocsp.ws.symantec.com www.googleapis.com
deno: deno.land jsr.io | fresh.deno.dev googleapis.deno.dev
dev-tools: | appveyor.com badgen.net circleci.com codacy.com codeclimate.com codecov.io coveralls.io deepsource.io
    drone.io readthedocs.io readthedocs.org renovatebot.com semaphoreci.com shields.io snyk.io sonarcloud.io
    sonarqube.com travis-ci.com
dotnet: nuget.org | *.vsblob.vsassets.io dc.services.visualstudio.com dot.net dotnet.microsoft.com
    dotnetcli.blob.core.windows.net nuget.pkg.github.com nugetregistryv2prod.blob.core.windows.net
    oneocsp.microsoft.com pkgs.dev.azure.com www.microsoft.com
elixir: hex.pm |
fonts: fonts.googleapis.com fonts.gstatic.com |
github: github.com *.githubusercontent.com | github-cloud.s3.amazonaws.com github.blog github.githubassets.com
gh-aw: | github.com raw.githubusercontent.com
go: golang.org | go.dev goproxy.io storage.googleapis.com
haskell: haskell.org |
java: maven.apache.org repo1.maven.org gradle.org | *.gradle-enterprise.cloud adoptium.net api.foojay.io
    archive.apache.org cdn.azul.com central.sonatype.com develocity.apache.org dl.google.com dlcdn.apache.org
    download.eclipse.org download.java.net download.oracle.com downloads.gradle-dn.com ge.spockframework.org
    jcenter.bintray.com jdk.java.net maven-central.storage-download.googleapis.com maven.google.com maven.oracle.com
    maven.pkg.github.com repo.grails.org repo.spring.io repository.apache.org scans-in.gradle.com www.java.com
julia: julialang.org | storage.julialang.net
kotlin: | download.jetbrains.com ge.jetbrains.com kotlin.bintray.com maven.pkg.jetbrains.space packages.jetbrains.team
latex: ctan.org | latex-project.org miktex.org tug.org
lean: lean-lang.org | leanprover.github.io
linux-distros: | apt.llvm.org archlinux.org cdn.redhat.com dl-cdn.alpinelinux.org dl.fedoraproject.org
    download.fedoraproject.org download.opensuse.org mirror.centos.org mirrors.fedoraproject.org pkg.alpinelinux.org
    vault.centos.org
lua: luarocks.org |
node: nodejs.org yarnpkg.com | api.npms.io bun.sh cdn.jsdelivr.net deb.nodesource.com deno.land esm.sh get.pnpm.io
    googleapis.deno.dev googlechromelabs.github.io jsr.io npm.pkg.github.com registry.bower.io storage.googleapis.com
    telemetry.vercel.com
node-cdns: | cdn.jsdelivr.net cdn.sheetjs.com code.jquery.com data.jsdelivr.com
ocaml: ocaml.org | erratique.ch
perl: cpan.org metacpan.org |
php: packagist.org getcomposer.org | bitbucket.org
playwright: cdn.playwright.dev playwright.download.prss.microsoft.com | storage.googleapis.com
powershell: powershellgallery.com |
python: bootstrap.pypa.io | pip.pypa.io
r: r-project.org cran.rstudio.com |
ruby: rubygems.org | *.rvm.io cache.ruby-lang.org gems.rubyforge.org gems.rubyonrails.org rubygems.pkg.github.com
rust: crates.io static.rust-lang.org | sh.rustup.rs
scala: repo.scala-sbt.org | dl.bintray.com jitpack.io repo.typesafe.com scala-ci.typesafe.com scala.jfrog.io
swift: swift.org cocoapods.org |
terraform: registry.terraform.io releases.hashicorp.com |
threat-detection: | api.business.githubcopilot.com api.enterprise.githubcopilot.com api.githubcopilot.com
    api.individual.githubcopilot.com github.com host.docker.internal telemetry.enterprise.githubcopilot.com
zig: ziglang.org | deps.files.ghostty.org pkg.machengine.org
"""
_ROWS = re.findall(r"(?m)^([\w-]+):(.*?)\|(.*(?:\n .*)*)", _TABLE)

TELLTALES = {name: telltales.split() for name, telltales, _ in _ROWS}
HOSTS = {name: f"{telltales} {others}".split() for name, telltales, others in _ROWS}
HOSTS["github-actions"] = [f"productionresultssa{number}.blob.core.windows.net" for number in range(20)]
HOSTS["local"] = []  # a jail's own loopback needs no rule
HOSTS["python-native"] = [*HOSTS["python"], "crates.io"]
HOSTS["default-safe-outputs"] = [*HOSTS["defaults"], *HOSTS["dev-tools"], *HOSTS["github"]]

# A list's wildcard must not open DNS over HTTPS, by which any name could be looked up.
EXCEPTIONS = {"chrome": ["dns.google.com"]}

# Anyone can have a name under these.
SHARED_HOSTING = """
    amazonaws.com s3.amazonaws.com cloudfront.net blob.core.windows.net web.core.windows.net azurewebsites.net
    azureedge.net storage.googleapis.com appspot.com cloudfunctions.net run.app web.app firebaseio.com github.io
    gitlab.io herokuapp.com netlify.app vercel.app pages.dev workers.dev r2.dev r2.cloudflarestorage.com
    trycloudflare.com digitaloceanspaces.com fly.dev onrender.com ngrok.io ngrok-free.app
""".split()
