# One node with three GPUs of 24 GB or more. Pods see only their own GPU, so pages travel between
# them over TCP. With a single GPU, set prefill.replicas to 0, decode.replicas to 1 and
# decode.rollout.maxSurge to 0: nothing is then served during an upgrade.
model:
  name: Qwen/Qwen2.5-7B-Instruct

modelCache:
  claim:
    create: true
    size: 50Gi
    # The chart then keeps every worker on the node that has the volume.
    accessMode: ReadWriteOnce

workers:
  gpu:
    enabled: true
  flags:
    context-length: 16384
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {memory: 32Gi}

decode:
  replicas: 2
