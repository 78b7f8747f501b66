{{/* The labels of one part. Takes (list $ PART). */}}
{{- define "longcat.labels" -}}
app.kubernetes.io/name: longcat-ascend
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Seconds that a stopping pod keeps serving, until no balancer or Service lists it any more. */}}
{{- define "longcat.linger" }}10{{ end }}

{{- define "longcat.preStop" -}}
lifecycle:
  preStop:
    exec:
      command: [sleep, {{ include "longcat.linger" . | quote }}]
{{- end }}

{{- define "longcat.gracePeriod" -}}
terminationGracePeriodSeconds: {{ add (include "longcat.linger" .) .Values.drainSeconds 30 }}
{{- end }}

{{- define "longcat.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false {{- /* a Service named longcat would set LONGCAT_PORT */}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{/* Where a pod of our image runs, and its first volume. More volumes may follow. */}}
{{- define "longcat.placement" -}}
{{ include "longcat.podBasics" . }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
volumes:
  - name: weights
    {{- if not .Values.weights.volume }}{{ fail "set weights.volume to the volume that holds, or will hold, the checkpoint" }}{{ end }}
    {{- toYaml .Values.weights.volume | nindent 4 }}
{{- end }}

{{- define "longcat.weightsMount" -}}
{name: weights, mountPath: /weights, readOnly: {{ eq .Values.weights.source "local" }}}
{{- end }}

{{/* Our image with its key and its weights. More variables may follow. */}}
{{- define "longcat.container" -}}
image: {{ required "set image to the one that you built from deploy/Dockerfile" .Values.image | quote }}
envFrom:
  - secretRef:
      name: {{ required "set secretName to a Secret that holds VLLM_API_KEY" .Values.secretName | quote }}
env:
  - {name: LONGCAT_SOURCE, value: {{ .Values.weights.source }}}
  - {name: LONGCAT_MODEL, value: {{ quote .Values.weights.model }}}
  - {name: HF_HUB_CACHE, value: /weights}
  - {name: MODELSCOPE_CACHE, value: /weights}
  {{- range $name, $value := .Values.env }}
  - {name: {{ quote $name }}, value: {{ include "longcat.word" $value }}}
  {{- end }}
{{- end }}

{{/* A value as a string. `quote` would write a large number as 1e+06. */}}
{{- define "longcat.word" }}{{ kindIs "string" . | ternary . (toJson .) | quote }}{{ end }}

{{/* CPU and memory, where the user has set neither a request nor a limit, and the devices. */}}
{{- define "longcat.resources" -}}
{{- $devices := int .Values.devicesPerNode -}}
{{- $memory := add .Values.tablesGiB (mul 4 $devices) (mul .Values.hostCacheGiB (max 1 (div $devices 8))) -}}
{{- $usual := dict "cpu" (mul 2 $devices) "memory" (printf "%dGi" $memory) -}}
{{- range keys (.Values.resources.limits | default dict) }}{{ $_ := unset $usual . }}{{ end -}}
{{- merge (dict "limits" (dict .Values.npuResource $devices)) (deepCopy .Values.resources) (dict "requests" $usual) | toJson -}}
{{- end }}

{{/* An engine's pod. Takes (list $ ROLE PART). The part is the role, or a follower that only lends it devices. */}}
{{- define "longcat.enginePod" -}}
{{- $role := index . 1 -}}
{{- $serves := eq (last .) $role -}}
{{- $labels := include "longcat.labels" . | fromYaml -}}
{{- with first . -}}
{{- $group := gt (int .Values.nodesPerReplica) 1 -}}
{{- $apart := ne $role "engine" -}}
{{- $networked := or $group $apart -}}
{{- $paths := concat .Values.driverPaths (ternary (list "/etc/hccn.conf") (list) $networked) -}}
{{- $scrape := ternary (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .Values.port)) dict $serves -}}
metadata:
  labels: {{ merge $labels .Values.podLabels | toJson }}
  annotations: {{ merge dict .Values.podAnnotations $scrape | toJson }}
spec:
  {{- with .Values.schedulerName }}
  schedulerName: {{ quote . }}
  {{- end }}
  {{- if $networked }}
  hostNetwork: true {{- /* HCCL and Mooncake need it */}}
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  hostIPC: {{ .Values.hostIPC }}
  {{- include "longcat.gracePeriod" . | nindent 2 }}
  {{- include "longcat.placement" . | nindent 2 }}
    {{- if .Values.hostIPC }}
    - {name: shm, hostPath: {path: /dev/shm}} {{- /* it holds the lock under which the tables are filled */}}
    {{- else }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }}}}
    {{- end }}
    - {name: device-logs, emptyDir: {}}
    {{- /* It must outlive a crash, so that the self-test remembers the cause. A group's pods do not. */}}
    {{- if $group }}
    - {name: cache, hostPath: {path: /var/cache/longcat-ascend, type: DirectoryOrCreate}}
    {{- else }}
    - {name: cache, emptyDir: {}}
    {{- end }}
    {{- range $index, $path := $paths }}
    - {name: driver-{{ $index }}, hostPath: {path: {{ quote $path }}}}
    {{- end }}
  containers:
    - name: engine
      args:
        - serve
        {{- range concat .Values.flags (dig $role "flags" list .Values.AsMap) }}
        - {{ include "longcat.word" . }}
        {{- end }}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {add: [IPC_LOCK]} {{- /* the driver pins the host memory that a device reads */}}
      {{- include "longcat.container" . | nindent 6 }}
        - {name: LONGCAT_MODEL_NAME, value: {{ quote .Values.modelName }}}
        - {name: LONGCAT_PORT, value: {{ quote .Values.port }}}
        - {name: LONGCAT_DEVICES, value: {{ quote .Values.devicesPerNode }}}
        - {name: LONGCAT_START_SECONDS, value: {{ quote .Values.startSeconds }}}
        - {name: LONGCAT_DRAIN_SECONDS, value: {{ quote .Values.drainSeconds }}}
        - {name: LONGCAT_HOST_CACHE_GIB, value: {{ quote .Values.hostCacheGiB }}}
        {{- if $networked }}
        - {name: LONGCAT_NODE_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        {{- end }}
        {{- if $apart }}
        - {name: LONGCAT_ROLE, value: {{ $role }}}
        - name: LONGCAT_ASCEND_KV_SECRET
          valueFrom: {secretKeyRef: {name: {{ quote .Values.secretName }}, key: LONGCAT_ASCEND_KV_SECRET}}
        {{- end }}
        {{- if $group }}
        - {name: LONGCAT_NODES, value: {{ quote .Values.nodesPerReplica }}}
        - name: LONGCAT_NODE_RANK
          valueFrom: {fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']"}}
        - {name: LONGCAT_LEADER, value: $(LWS_LEADER_ADDRESS)}
        {{- end }}
      resources: {{ include "longcat.resources" . }}
      volumeMounts:
        - {{ include "longcat.weightsMount" . }}
        - {name: shm, mountPath: /dev/shm}
        - {name: device-logs, mountPath: /root/ascend/log}
        - {name: cache, mountPath: /root/.cache}
        {{- range $index, $path := $paths }}
        - {name: driver-{{ $index }}, mountPath: {{ quote $path }}, readOnly: true}
        {{- end }}
      {{- include "longcat.preStop" . | nindent 6 }}
      {{- if $serves }}
      ports:
        - {name: http, containerPort: {{ .Values.port }}}
      startupProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: {{ add1 (div .Values.startSeconds 10) }}
      readinessProbe:
        httpGet: {path: /health, port: http}
        timeoutSeconds: 10
      livenessProbe:
        httpGet: {path: /health, port: http}
        timeoutSeconds: 10
        failureThreshold: 6
      {{- end }}
{{- end }}
{{- end }}
