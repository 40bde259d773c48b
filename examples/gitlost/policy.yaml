# A public repository's triage, which may ask a private one a single small question.
enclaves:
  - script:
    repos:
      - repo: acme/roadmap
        sensitivity: confidential # 8 bits a run
        path: roadmap # without this it is fetched, with GH_TOKEN
tools:
  cli-proxy: [enclave]
safe-outputs:
  add-comment: { target: "*" }
  threat-detection: false # only so that the example needs no model
