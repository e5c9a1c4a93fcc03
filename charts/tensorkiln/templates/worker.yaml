{{- $worker := list . "worker" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tensorkiln.metadata" $worker | nindent 2 }}
spec:
  replicas: {{ .Values.worker.replicas }}
  selector:
    matchLabels: {{- include "tensorkiln.selector" $worker | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tensorkiln.selector" $worker | nindent 8 }}
    spec:
      {{- include "tensorkiln.pod" $worker | nindent 6 }}
      containers:
        # It needs no probe: a job that it stops working on goes to another when the lease lapses.
        - {{ include "tensorkiln.container" $worker | indent 10 | trim }}
          args: [worker]
{{- if .Values.worker.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tensorkiln.metadata" $worker | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tensorkiln.selector" $worker | nindent 6 }}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range .Values.worker.networkPolicy.egress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
