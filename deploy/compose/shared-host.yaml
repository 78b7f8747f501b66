# Laid over compose.yaml by rollout.sh, for several engines on one host.
services:
  engine:
    ipc: host # they find one copy of the n-gram tables in its shared memory
