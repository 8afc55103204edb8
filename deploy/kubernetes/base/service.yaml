apiVersion: v1
kind: Service
metadata:
  name: calibserve
spec:
  ports:
    - {name: http, port: 80, targetPort: http}
