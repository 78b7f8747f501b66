{{- $roles := dict "engine" .Values.replicas }}
{{- if eq .Values.layout "disaggregated" }}
{{- if ne (int .Values.replicas) 1 }}{{ fail "with layout=disaggregated, set prefill.replicas and decode.replicas in place of replicas" }}{{ end }}
{{- $roles = dict "prefill" .Values.prefill.replicas "decode" .Values.decode.replicas }}
{{- end }}
{{- range $role, $count := $roles }}
{{- with $ }}
---
{{- /* Both kinds stop a replica before they start its successor, since a spare NPU is rare. */}}
{{- if gt (int .Values.nodesPerReplica) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ .Release.Name }}-{{ $role }}
spec:
  replicas: {{ $count }}
  startupPolicy: LeaderCreated {{- /* the leader cannot be ready without its followers */}}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxSurge: 0, maxUnavailable: 1}
  leaderWorkerTemplate:
    size: {{ .Values.nodesPerReplica }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "longcat.enginePod" (list $ $role $role) | nindent 6 }}
    workerTemplate: {{- include "longcat.enginePod" (list $ $role "follower") | nindent 6 }}
{{- else }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-{{ $role }}
spec:
  replicas: {{ $count }}
  progressDeadlineSeconds: {{ add .Values.startSeconds .Values.drainSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "longcat.labels" (list $ $role) | nindent 6 }}
  template: {{- include "longcat.enginePod" (list $ $role $role) | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-{{ $role }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "longcat.labels" (list $ $role) | nindent 6 }}
{{- end }}
---
# Its name resolves to every ready replica, which is how the balancer finds them.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-{{ eq $role "engine" | ternary "replicas" $role }}
spec:
  clusterIP: None
  selector: {{- include "longcat.labels" (list $ $role) | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.port }}}
{{- if .Values.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-{{ $role }}
spec:
  selector:
    matchLabels: {{- include "longcat.labels" (list $ $role) | nindent 6 }}
  podMetricsEndpoints:
    - port: http
{{- end }}
{{- end }}
{{- end }}
