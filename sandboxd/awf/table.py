"""Every flag and config key of AWF, and its fate here. The parsers, --help and docs/awf.md all read this table."""

TRANSLATED, INERT, REFUSED = "translated", "inert", "refused"


class Setting:
    """`names` are its flags, its key in a config file, and `$VARIABLE` if AWF reads one where neither is given.

    `kind` is switch, text, count, number, commas (a list, or text with commas), many (a list, or a repeated flag),
    optional (a flag that may have a value), lists (a mapping of lists), any, or choices parted by `|`.
    """

    def __init__(self, names: str, kind: str, fate: str, note: str, target: str = "") -> None:
        words = names.split()
        self.flags = [word for word in words if word[0] == "-"]
        self.variable = next((word[1:] for word in words if word[0] == "$" and word.isupper()), "")
        self.key = next((word for word in words if word[0] != "-" and not word.isupper()), "")
        self.name = self.key or self.flags[-1]  # by which its value is looked up
        self.kind, self.fate, self.note, self.target = kind, fate, note, target
        self.spelling: str | None = None  # a format, if the value goes to its target with no other logic
        self.warns = False
        self.harmless: tuple[str, ...] = ()  # values that are not refused


def _copied(names: str, kind: str, target: str, note: str = "", spelling: str = "") -> Setting:
    """`target` is a key of the policy, or a `$VARIABLE` that the daemon reads."""
    setting = Setting(names, kind, TRANSLATED, note, target)
    setting.spelling = spelling
    return setting


def _translated(names: str, kind: str, target: str, note: str = "") -> Setting:
    return Setting(names, kind, TRANSLATED, note, target)


def _inert(names: str, kind: str, why: str, warns: bool = False) -> Setting:
    setting = Setting(names, kind, INERT, why)
    setting.warns = warns
    return setting


def _refused(names: str, kind: str, why: str, harmless: tuple[str, ...] = ()) -> Setting:
    setting = Setting(names, kind, REFUSED, why)
    setting.harmless = harmless
    return setting


def _target(provider: str, has_path_flag: bool = True) -> list[Setting]:
    key, variable = f"apiProxy.targets.{provider}", f"${provider.upper()}_API"
    path_flag = f"--{provider}-api-base-path" * has_path_flag
    return [
        _translated(f"--{provider}-api-target {key}.host {variable}_TARGET", "text", "llm", _BASE_URL),
        _translated(f"{path_flag} {key}.basePath {variable}_BASE_PATH", "text", "llm", _BASE_URL),
    ]


def _identity(key: str, variable: str, target: str) -> Setting:
    return _translated(f"apiProxy.auth.{key} $AWF_AUTH_{variable}", "text", f"${target}")


_BASE_URL = "The provider's base URL"
_NO_IMAGE = "a jail has no image"
_ONE_FILESYSTEM = "a jail sees the runner's own files, so nothing is staged for a Docker engine"
_SAME_KERNEL = "a jail shares this machine's kernel, and gives neither gVisor nor a microVM; drop it, or keep AWF"
_IN_THE_RECORD = "the run's record is always whole; see `sandboxd logs`"
_NO_WEIGHTS = "tokens are not weighted; cap spend with apiProxy.maxAiCredits, and choose models with allowedModels"
_OPERATORS_PRICES = "Only checked: sandboxd's prices count, and under `maxAiCredits`, a higher price is refused"
_FIXED_EXCHANGE = "the token exchange uses the provider's usual audience, scope and address"
_NOTHING_ADDED = "the proxy adds no header, field or cache breakpoint to a model request; drop it"
_HOST_PORTS = "network.host-gateway-ports"
_MICROVM_FLAGS = """
    binary kernel rootfs supervisor vcpus memory-mib api-timeout-ms
    binary-sha256 virtiofsd-sha256 kernel-sha256 rootfs-sha256 supervisor-sha256
""".split()

SETTINGS = [
    _translated("--config", "text", "", "JSON or YAML; `-` is stdin. A flag replaces its key"),
    _inert("$schema", "text", "it is for editors"),
    # The network
    _translated("-d --allow-domains network.allowDomains", "commas", "network.allowed"),
    _translated("--allow-domains-file", "text", "network.allowed", "Lines or commas, and `#` comments"),
    _translated("--ruleset-file", "many", "network.allowed", "`subdomains: false` allows that name alone"),
    _translated("--block-domains network.blockDomains", "commas", "network.blocked"),
    _translated("--block-domains-file", "text", "network.blocked"),
    _copied("--dns-servers network.dnsServers", "commas", "network.dns-servers"),
    _copied("--upstream-proxy network.upstreamProxy", "text", "network.upstream-proxy"),
    _inert("--network-isolation network.isolation", "switch", "a jail's network is always its own"),
    _inert("--no-network-isolation", "switch", "a jail's network is always its own"),
    _copied("--topology-attach network.topologyAttach", "many", "network.containers", "By its name, on any port"),
    _refused("--dns-over-https", "optional", "the firewall resolves over plain DNS; use --dns-servers"),
    _inert("--ssl-bump security.sslBump", "switch", "TLS is opened for just the hosts whose rules need it"),
    _translated("--allow-urls", "commas", "network.allow-urls", "As in AWF, plain allowed domains are then closed"),
    _translated("--enable-dlp security.enableDlp", "switch", "network.allow-urls", "Every allowed host is inspected"),
    _translated("--enable-host-access security.enableHostAccess", "switch", _HOST_PORTS, "Ports 80 and 443"),
    _translated("--allow-host-ports security.allowHostPorts", "commas", _HOST_PORTS, "Ports and ranges"),
    _translated(
        "--allow-host-service-ports security.allowHostServicePorts",
        "commas",
        _HOST_PORTS,
        "Databases' ports too. As in AWF, it needs `--legacy-security`",
    ),
    _translated("--legacy-security security.legacySecurity", "switch", "", "Only lets service ports be opened"),
    _translated("--security-mode security.securityMode", "strict|compat", "", "`compat` is `--legacy-security`"),
    _translated(
        "--difc-proxy-host security.difcProxy.host",
        "text",
        "network.allow-host-ports",
        "`gh` goes to that port of the host's localhost, with no token",
    ),
    _translated("--difc-proxy-ca-cert security.difcProxy.caCert", "text", "mount", "Added to `SSL_CERT_DIR`"),
    # Variables
    _translated("-e --env", "many", "env", "`NAME` alone passes your value"),
    _copied("--env-all environment.envAll", "switch", "env-all"),
    _translated("--exclude-env environment.excludeEnv", "many", "exclude-env"),
    _translated("--env-file environment.envFile", "text", "env"),
    # Files and limits
    _translated("-v --mount container.mounts", "many", "mount", "Writable unless `:ro`. `/host/x` means `/x`"),
    _translated("filesystem.allowWrite", "many", "mount", "The rest of the workspace and mounts is read-only"),
    _translated("--container-workdir container.containerWorkDir", "text", "workdir", "Default: the home"),
    _translated("--session-state-dir logging.sessionStateDir", "text", "mount", "At `~/.copilot/session-state`"),
    _copied("container.runnerToolCachePath", "text", "$RUNNER_TOOL_CACHE"),
    _translated("--tty container.tty", "switch", "", "The command's output is a terminal"),
    _copied("--memory-limit container.memoryLimit", "text", "memory"),
    _copied("--pids-limit container.pidsLimit", "count", "pids"),
    _copied("--agent-timeout container.agentTimeout", "number", "timeout", "In minutes", "{}m"),
    _translated("enclaves", "any", "enclaves", "See [enclaves](#enclaves)"),
    # Docker and other runtimes
    _copied("--docker-host container.dockerHost", "text", "$DOCKER_HOST", "Where attached containers are looked up"),
    _refused(
        "--enable-dind container.enableDind", "switch", "the Docker socket is root on the host, so no jail has it"
    ),
    _refused("--container-runtime container.containerRuntime", "text", _SAME_KERNEL, harmless=("docker", "runc")),
    _refused("--cloud-hypervisor-preview", "switch", _SAME_KERNEL),
    *(_refused(f"--cloud-hypervisor-{name}", "text", _SAME_KERNEL) for name in _MICROVM_FLAGS),
    _refused("cloudHypervisor", "any", _SAME_KERNEL),
    _inert("-b --build-local container.buildLocal", "switch", _NO_IMAGE),
    _inert("--skip-pull container.skipPull", "switch", _NO_IMAGE),
    _inert("--agent-image container.agentImage", "text", _NO_IMAGE),
    _inert("--image-registry container.imageRegistry", "text", _NO_IMAGE),
    _inert("--image-tag container.imageTag", "text", _NO_IMAGE),
    _inert("container.images", "any", _NO_IMAGE),
    _inert("runner.sysrootImage", "text", _NO_IMAGE),
    _inert("--docker-host-path-prefix container.dockerHostPathPrefix", "text", _ONE_FILESYSTEM),
    _inert("runner.topology", "text", _ONE_FILESYSTEM),
    _inert("chroot.binariesSourcePath", "text", _ONE_FILESYSTEM),
    *(_inert(f"dind.{name}", "any", _ONE_FILESYSTEM) for name in "preStageDirs workDir stagingImage".split()),
    _inert("dind.stageEngineBinary", "any", _ONE_FILESYSTEM),
    *(
        _inert(f"chroot.identity.{name}", "any", "the command has your name and home, and a uid of its own")
        for name in ("home", "user", "uid", "gid")
    ),
    _inert("platform.type", "text", "`GITHUB_SERVER_URL` tells which GitHub it is"),
    _inert("--work-dir container.workDir", "text", "the daemon has its own scratch space"),
    _inert("-k --keep-containers", "switch", "nothing outlives a run but its record", warns=True),
    # Models
    _inert("--enable-api-proxy apiProxy.enabled", "switch", "the proxy is always on"),
    _refused("--no-enable-api-proxy", "switch", "no key enters a jail, so the proxy is always on; drop it"),
    *_target("openai"),
    *_target("anthropic"),
    *_target("copilot", has_path_flag=False),
    *_target("gemini"),
    *_target("vertex"),
    _translated("--openai-base-url-env apiProxy.targets.openai.baseUrlEnv", "text", "$OPENAI_BASE_URL"),
    *(
        _translated(
            f"--{name}-api-auth-header apiProxy.targets.{name}.authHeader $AWF_{name.upper()}_AUTH_HEADER",
            "text",
            "llm-auth-headers",
        )
        for name in ("openai", "anthropic")
    ),
    *(
        _translated(f"apiProxy.targets.{name}.authHeader", "text", "llm-auth-headers")
        for name in ("copilot", "gemini", "vertex")
    ),
    *(
        _refused(f"apiProxy.targets.copilot.{name}", "any", _NOTHING_ADDED)
        for name in ("extraHeaders", "extraBodyFields", "sessionId")
    ),
    _copied("apiProxy.modelRouter.baseUrl", "text", "$COPILOT_PROVIDER_BASE_URL"),
    _copied("apiProxy.modelRouter.providerType", "text", "$COPILOT_PROVIDER_TYPE"),
    _copied("apiProxy.maxAiCredits", "number", "max-ai-credits"),
    _copied("apiProxy.maxRuns", "count", "max-turns"),
    _copied("apiProxy.maxTurns", "count", "max-turns", "It wins over `maxRuns`"),
    _copied("--max-cache-misses apiProxy.maxCacheMisses", "count", "max-cache-misses"),
    _copied("--max-permission-denied apiProxy.maxPermissionDenied", "count", "max-permission-denied"),
    _copied("--enable-token-steering apiProxy.enableTokenSteering", "switch", "budget-warnings"),
    _translated("apiProxy.models", "lists", "models.aliases"),
    _copied("apiProxy.allowedModels", "many", "models.allowed"),
    _copied("apiProxy.disallowedModels", "many", "models.blocked"),
    _refused("apiProxy.maxEffectiveTokens", "count", _NO_WEIGHTS),
    _refused("--max-model-multiplier-cap apiProxy.maxModelMultiplierCap", "number", _NO_WEIGHTS),
    _inert("--max-model-multiplier apiProxy.modelMultipliers", "any", "only the two refused caps use weights"),
    _inert("apiProxy.defaultModelMultiplier", "number", "only the two refused caps use weights"),
    _translated("apiProxy.providers", "any", "", _OPERATORS_PRICES),
    _translated("apiProxy.defaultAiCreditsPricing", "any", "", _OPERATORS_PRICES),
    _inert("apiProxy.modelFallback", "any", "a model that is not found is never replaced by another"),
    _inert("apiProxy.requestedModel", "text", "the provider says so if it lacks the model"),
    _refused("--anthropic-auto-cache apiProxy.anthropicAutoCache", "switch", _NOTHING_ADDED),
    _inert("--anthropic-cache-tail-ttl apiProxy.anthropicCacheTailTtl", "5m|1h", "only the refused auto-cache uses it"),
    _translated("--rate-limit-rpm rateLimiting.requestsPerMinute", "count", "rate-limit-rpm", "600 with another"),
    _translated("--rate-limit-rph rateLimiting.requestsPerHour", "count", "rate-limit-rph", "10,000 with another"),
    _translated(
        "--rate-limit-bytes-pm rateLimiting.bytesPerMinute", "count", "rate-limit-bytes-pm", "50M with another"
    ),
    _translated("--no-rate-limit", "switch", "", "Sets no rate limit"),
    _translated("rateLimiting.enabled", "switch", "", "`false` is `--no-rate-limit`"),
    _translated("apiProxy.auth.type $AWF_AUTH_TYPE", "github-oidc", "llm", "Turns that provider on, with no key"),
    _translated("apiProxy.auth.provider $AWF_AUTH_PROVIDER", "azure|aws|gcp|anthropic", "llm", "Default: `azure`"),
    _identity("azureTenantId", "AZURE_TENANT_ID", "AZURE_TENANT_ID"),
    _identity("azureClientId", "AZURE_CLIENT_ID", "AZURE_CLIENT_ID"),
    _translated("apiProxy.auth.azureCloud $AWF_AUTH_AZURE_CLOUD", "public|usgovernment|china", "$AZURE_AUTHORITY_HOST"),
    _identity("awsRoleArn", "AWS_ROLE_ARN", "AWS_ROLE_ARN"),
    _identity("awsRegion", "AWS_REGION", "AWS_REGION"),
    _identity("gcpWorkloadIdentityProvider", "GCP_WORKLOAD_IDENTITY_PROVIDER", "GOOGLE_WORKLOAD_IDENTITY_PROVIDER"),
    _identity("gcpServiceAccount", "GCP_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT"),
    _identity("anthropicFederationRuleId", "ANTHROPIC_FEDERATION_RULE_ID", "ANTHROPIC_FEDERATION_RULE_ID"),
    _identity("anthropicOrganizationId", "ANTHROPIC_ORGANIZATION_ID", "ANTHROPIC_ORGANIZATION_ID"),
    _identity("anthropicServiceAccountId", "ANTHROPIC_SERVICE_ACCOUNT_ID", "ANTHROPIC_SERVICE_ACCOUNT_ID"),
    _identity("anthropicWorkspaceId", "ANTHROPIC_WORKSPACE_ID", "ANTHROPIC_WORKSPACE_ID"),
    _refused("apiProxy.auth.awsRoleSessionName", "text", "sandboxd names the session; drop it"),
    _refused(
        "apiProxy.auth.oidcAudience $AWF_AUTH_OIDC_AUDIENCE",
        "text",
        _FIXED_EXCHANGE,
        harmless=("api://AzureADTokenExchange", "sts.amazonaws.com", "https://api.anthropic.com"),
    ),
    _refused("apiProxy.auth.azureScope", "text", _FIXED_EXCHANGE, ("https://cognitiveservices.azure.com/.default",)),
    _refused("apiProxy.auth.gcpScope", "text", _FIXED_EXCHANGE, ("https://www.googleapis.com/auth/cloud-platform",)),
    _refused("apiProxy.auth.anthropicTokenUrl", "text", _FIXED_EXCHANGE, ("https://api.anthropic.com/v1/oauth/token",)),
    _translated("--reflect", "switch", "", "Prints the proxy's `/reflect`, and runs no command of yours"),
    # Logs
    _translated(
        "--proxy-logs-dir logging.proxyLogsDir", "text", "", "Gets `access.log`, `audit.jsonl` and token usage"
    ),
    _translated("--audit-dir logging.auditDir $AWF_AUDIT_DIR", "text", "", "Gets `policy-manifest.json`"),
    _inert("--log-level logging.logLevel", "debug|info|warn|error", _IN_THE_RECORD),
    _inert("--diagnostic-logs logging.diagnosticLogs", "switch", _IN_THE_RECORD),
    _inert("apiProxy.logging", "any", _IN_THE_RECORD),
    _inert("apiProxy.diagnostics", "any", _IN_THE_RECORD),
    # AWF has none of these
    _copied("--allow-addresses", "commas", "network.allow-addresses", "sandboxd's own"),
    _copied("--allow-provider-tools", "commas", "allow-provider-tools", "sandboxd's own"),
    _translated("--dry-run", "switch", "", "sandboxd's own: prints the mounts, rules and variables"),
    _translated("-V --version", "switch", "", "Prints sandboxd's version"),
    _translated("-h --help", "switch", "", "Prints these options"),
]
BY_FLAG = {flag: setting for setting in SETTINGS for flag in setting.flags}
BY_KEY = {setting.key: setting for setting in SETTINGS if setting.key}
