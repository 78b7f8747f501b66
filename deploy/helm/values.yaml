# Built from deploy/Dockerfile and pushed where the cluster can pull it. Required.
image: ""
imagePullSecrets: []

# A Secret with the key VLLM_API_KEY. Its other keys, such as HF_TOKEN, become variables too. Required.
secretName: ""

weights:
  source: local # or huggingface, or modelscope
  model: /weights # a folder in the volume, which is mounted at /weights, or the name on the hub
  volume: {} # any volume source, such as {persistentVolumeClaim: {claimName: longcat}}. Required.

replicas: 1
nodesPerReplica: 1 # above 1, a replica is a LeaderWorkerSet group, with data and expert parallelism
devicesPerNode: 8
npuResource: huawei.com/Ascend910 # or huawei.com/ascend-1980, or huawei.com/npu: see `kubectl describe node`
# Host paths, mounted read-only. Empty the list if Ascend Docker Runtime mounts the driver for you.
driverPaths:
  - /usr/local/dcmi
  - /usr/local/bin/npu-smi
  - /usr/local/Ascend/driver
  - /etc/ascend_install.info

modelName: longcat
port: 8000
flags: [] # more flags for `vllm serve`
env: {}
startSeconds: 3600 # to download and load 129 GiB, and capture the graphs
drainSeconds: 300
sharedMemory: 16Gi
hostIPC: false # lets replicas on one node share one copy of the n-gram tables, where those are in host memory
resources: {requests: {}, limits: {}} # CPU and memory
nodeSelector: {}
tolerations: []

balancer:
  image: nginx:1.28
  replicas: 2
  serviceType: ClusterIP

podMonitor: false # for the Prometheus Operator; the pods carry prometheus.io annotations either way
checkFlags: [] # more flags for `longcat-ascend check` in `helm test`
