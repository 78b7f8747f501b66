# `helm test`: compare the served model with the CPU reference, through the balancer.
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-check
  labels: {{- include "longcat.labels" (list $ "check") | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  restartPolicy: Never
  {{- include "longcat.placement" . | nindent 2 }}
  containers:
    - name: check
      args:
        - check
        - --url
        - http://{{ .Release.Name }}:{{ .Values.port }}
        {{- range .Values.checkFlags }}
        - {{ include "longcat.word" . }}
        {{- end }}
      securityContext: {allowPrivilegeEscalation: false}
      {{- include "longcat.container" . | nindent 6 }}
        - {name: TORCH_DEVICE_BACKEND_AUTOLOAD, value: "0"} # this pod has no NPU, so torch must not load torch_npu
      volumeMounts:
        - {{ include "longcat.weightsMount" . }}
