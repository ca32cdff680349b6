- id: jaxplace
  name: jaxplace lint
  description: Find JAX placement faults without running anything.
  entry: jaxplace lint --force-exclude
  language: python
  types_or: [python, jupyter]
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
