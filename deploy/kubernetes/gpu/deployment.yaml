apiVersion: apps/v1
kind: Deployment
metadata:
  name: calibserve
spec:
  strategy:
    # Stop an old pod before starting a new one, so that a rollout needs no spare GPU.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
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
