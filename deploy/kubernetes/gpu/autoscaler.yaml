# CPU use says little about how busy a GPU is, so scale on the images that wait for it. This metric comes from an
# adapter for custom metrics, such as prometheus-adapter. Without one, the deployment stays at minReplicas.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: calibserve
spec:
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: calibserve_queue_depth_images}
        target: {type: AverageValue, averageValue: "32"}
  behavior:
    scaleUp: {stabilizationWindowSeconds: 60}  # One large request must not claim another GPU.
