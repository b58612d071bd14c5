# Temporal's dynamic configuration for docker-compose.yml.
system.enableActivityEagerExecution:
  - value: true
history.transferProcessorMaxPollRPS:
  - value: 1000
frontend.namespaceRPS.visibility:
  - value: 100
frontend.enableServerVersionCheck:
  - value: false
