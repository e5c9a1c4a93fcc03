{{/* Each of these takes (list $ ROLE), where ROLE is "api" or "worker". */}}

{{- define "tensorkiln.selector" -}}
app.kubernetes.io/name: tensorkiln
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tensorkiln.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
labels:
  {{- include "tensorkiln.selector" . | nindent 2 }}
{{- end }}

{{/* A pod's spec, but for its container. */}}
{{- define "tensorkiln.pod" -}}
{{- $values := (first .).Values -}}
# They would set TENSORKILN_PORT and its like, which are settings.
enableServiceLinks: false
automountServiceAccountToken: false
serviceAccountName: {{ $values.serviceAccountName | quote }}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
terminationGracePeriodSeconds: 35
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: data, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
{{- end }}

{{- define "tensorkiln.container" -}}
{{- $values := (first .).Values -}}
{{- $own := get $values (last .) -}}
name: {{ last . }}
image: {{ $own.image | default (required "set image" $values.image) | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: data, mountPath: /data}
  - {name: tmp, mountPath: /tmp}
resources:
  limits:
    cpu: {{ $values.cores }}
    memory: {{ $own.memory }}
    ephemeral-storage: {{ $own.disk }}
    {{- with $values.gpus }}
    nvidia.com/gpu: {{ . }}
    {{- end }}
env:
  - name: TENSORKILN_BLOB_URL
    value: {{ required "set blobUrl" $values.blobUrl | quote }}
  {{- range $name, $value := $values.env }}
  - name: {{ $name | quote }}
    {{- /* Helm would write a large number as 1e+06. */}}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
  {{- $optional := dict "TENSORKILN_DATABASE_URL" false "AWS_ACCESS_KEY_ID" true "AWS_SECRET_ACCESS_KEY" true }}
  {{- if eq (last .) "api" }}
  {{- $_ := set $optional "TENSORKILN_ADMIN_KEY" false }}
  {{- $_ := set $optional "TENSORKILN_API_KEY" true }}
  {{- end }}
  {{- range $name, $isOptional := $optional }}
  - name: {{ $name }}
    valueFrom:
      secretKeyRef: {name: {{ quote $values.secretName }}, key: {{ $name }}, optional: {{ $isOptional }}}
  {{- end }}
{{- end }}
