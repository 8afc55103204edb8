apiVersion: apps/v1
kind: Deployment
metadata:
  name: calibserve
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: calibserve
          env:
            - {name: CALIBSERVE_DEVICE, value: cuda}
          resources:
            requests: {memory: 4Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
