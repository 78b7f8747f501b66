# Built from deploy/Dockerfile and pushed where the cluster can pull it. Required.
image: ""
imagePullSecrets: []

# A Secret with the key VLLM_API_KEY. Its other keys, such as HF_TOKEN, become variables too. Required.
# With layout=disaggregated it must also hold LONGCAT_ASCEND_KV_SECRET, which clients never see.
secretName: ""

weights:
  source: local # or huggingface, or modelscope
  model: /weights # a folder in the volume, which is mounted at /weights, or the name on the hub
  volume: {} # any volume source, such as {persistentVolumeClaim: {claimName: longcat}}. Required.

layout: replicas # or disaggregated: some engines only prefill, and the others only decode
replicas: 1
prefill: {replicas: 1, flags: []} # with layout=disaggregated. A role's flags follow `flags` below
decode: {replicas: 1, flags: []}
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
flags: [] # as `longcat-ascend plan` takes them, such as [-dcp, 8] or [--no-mtp], and any others for `vllm serve`
hostCacheGiB: 0 # a prefix cache in host memory, for each data-parallel rank
env: {} # more variables, such as HCCL_* and LONGCAT_ASCEND_*
startSeconds: 3600 # to download and load 129 GiB, and capture the graphs
drainSeconds: 300
sharedMemory: 16Gi
hostIPC: false # lets replicas on one node share one copy of the n-gram tables, where those are in host memory
tablesGiB: 64 # host memory for the n-gram tables. LongCat-2.0 and 2.5 need 268
# By default a pod requests 2 CPUs and 4 GiB for each device, tablesGiB, and hostCacheGiB for each 8 devices.
# With more data-parallel ranks than that, request the memory that `longcat-ascend plan` counts for each host.
resources: {requests: {}, limits: {}}
schedulerName: "" # volcano, if your device plugin works with that scheduler
podLabels: {} # these two are for the engines' pods
podAnnotations: {}
nodeSelector: {}
tolerations: []

balancer:
  image: nginx:1.28
  routerImage: "" # built from deploy/router.Dockerfile. Required with layout=disaggregated
  replicas: 2
  serviceType: ClusterIP

podMonitor: false # for the Prometheus Operator; the pods carry prometheus.io annotations either way
checkFlags: [] # more flags for `longcat-ascend check` in `helm test`
