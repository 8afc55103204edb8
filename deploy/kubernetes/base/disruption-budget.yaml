apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: calibserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: calibserve}
