apiVersion: apps/v1
kind: Deployment
metadata:
  name: calibserve
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      enableServiceLinks: false  # Otherwise a Service named calibserve would set CALIBSERVE_PORT to a URL.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40  # The drain delay plus the drain, with five seconds to spare.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: calibserve
          image: calibserve
          ports:
            - {name: http, containerPort: 8000}
          env:
            - {name: CALIBSERVE_DRAIN_DELAY, value: "10"}
            - {name: CALIBSERVE_DRAIN_SECONDS, value: "25"}
            - {name: CALIBSERVE_MAX_UPLOAD_BYTES, value: "800000000"}  # Raise it with the memory limit.
            - {name: HOME, value: /tmp}
            - name: CALIBSERVE_STORE
              valueFrom:
                secretKeyRef: {name: calibserve, key: store}
            - name: CALIBSERVE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: calibserve, key: admin-token}
            - name: CALIBSERVE_FEEDBACK_TOKEN
              valueFrom:
                secretKeyRef: {name: calibserve, key: feedback-token, optional: true}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: uploads, mountPath: /tmp}
      volumes:
        - name: uploads
          emptyDir: {sizeLimit: 2Gi}
