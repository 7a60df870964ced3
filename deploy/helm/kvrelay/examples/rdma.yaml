# Tensor-parallel pools on nodes with 80 GB GPUs and InfiniBand or RoCE, each scaled on its own
# signal. It needs the GPU and RDMA device plugins, Multus, the Prometheus operator and KEDA.
model:
  name: meta-llama/Llama-3.3-70B-Instruct

hubToken:
  existingSecret: hugging-face

modelCache:
  claim:
    create: true
    size: 300Gi

tls:
  enabled: true

workers:
  gpu:
    enabled: true
  rdma:
    enabled: true
    resources:
      rdma/hca_shared_devices_a: 1
    networks: [rdma-network]
    runAsRoot: true
  sharedMemory: 16Gi
  startupSeconds: 3600
  flags:
    context-length: 32768
    kv-cache-dtype: fp8_e4m3
  resources:
    requests: {cpu: "16", memory: 128Gi}

prefill:
  tensorParallel: 4
  flags:
    chunked-prefill-size: 8192
  autoscaling:
    enabled: true
    maxReplicas: 4
    target: 16384

decode:
  tensorParallel: 8
  flags:
    max-running-requests: 256
  # Grows at 70% of the slots or of the pages. With pools this large, the slots come first.
  autoscaling:
    enabled: true
    minReplicas: 2
    maxReplicas: 8

autoscaler:
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090

ingress:
  enabled: true
  className: nginx
  hosts: [llm.example.com]
  tlsSecret: llm-example-com

networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: ingress-nginx}
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  labels: {release: kube-prometheus-stack}
  serviceMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboards: {enabled: true}
