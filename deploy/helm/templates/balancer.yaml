apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-balancer
spec:
  replicas: {{ .Values.balancer.replicas }}
  selector:
    matchLabels: {{- include "longcat.labels" (list $ "balancer") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "longcat.labels" (list $ "balancer") | nindent 8 }}
      annotations:
        checksum/script: {{ .Files.Get "files/balancer.sh" | sha256sum | quote }}
    spec:
      {{- include "longcat.podBasics" . | nindent 6 }}
      {{- include "longcat.gracePeriod" . | nindent 6 }}
      volumes:
        - {name: script, configMap: {name: {{ .Release.Name }}-balancer}}
      containers:
        - name: balancer
          command: [sh, /script/balancer.sh]
          {{- if eq .Values.layout "disaggregated" }}
          image: {{ required "set balancer.routerImage to the one that you built from deploy/router.Dockerfile" .Values.balancer.routerImage | quote }}
          env:
            - {name: LONGCAT_PREFILLERS, value: {{ .Release.Name }}-prefill}
            - {name: LONGCAT_REPLICAS, value: {{ .Release.Name }}-decode}
          {{- else }}
          image: {{ quote .Values.balancer.image }}
          env:
            - {name: LONGCAT_REPLICAS, value: {{ .Release.Name }}-replicas}
          {{- end }}
            - {name: LONGCAT_PORT, value: {{ quote .Values.port }}}
          securityContext: {runAsUser: 101, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: script, mountPath: /script}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            tcpSocket: {port: http}
          {{- include "longcat.preStop" . | nindent 10 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-balancer
data:
  balancer.sh: | {{- .Files.Get "files/balancer.sh" | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  type: {{ .Values.balancer.serviceType }}
  selector: {{- include "longcat.labels" (list $ "balancer") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.port }}, targetPort: http}
