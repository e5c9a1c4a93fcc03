{{- $api := list . "api" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tensorkiln.metadata" $api | nindent 2 }}
spec:
  {{- if not .Values.api.autoscaler.enabled }}
  replicas: {{ .Values.api.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- include "tensorkiln.selector" $api | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tensorkiln.selector" $api | nindent 8 }}
    spec:
      {{- include "tensorkiln.pod" $api | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tensorkiln.selector" $api | nindent 14 }}
      containers:
        - {{ include "tensorkiln.container" $api | indent 10 | trim }}
          args:
            - serve
            - --no-compile
            {{- with .Values.api.grpcPort }}
            - --grpc-port={{ . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            {{- with .Values.api.grpcPort }}
            - {name: grpc, containerPort: {{ . }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Requests go on arriving until every node has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
---
apiVersion: v1
kind: Service
metadata: {{- include "tensorkiln.metadata" $api | nindent 2 }}
spec:
  selector: {{- include "tensorkiln.selector" $api | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    {{- with .Values.api.grpcPort }}
    - {name: grpc, port: {{ . }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tensorkiln.metadata" $api | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "tensorkiln.selector" $api | nindent 6 }}
{{- if .Values.api.autoscaler.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "tensorkiln.metadata" $api | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Release.Name }}-api}
  minReplicas: {{ .Values.api.replicas }}
  maxReplicas: {{ .Values.api.autoscaler.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .Values.api.autoscaler.cpuPercent }}}
{{- end }}
