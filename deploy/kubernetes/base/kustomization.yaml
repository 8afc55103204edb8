apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, autoscaler.yaml, disruption-budget.yaml]
labels:
  - pairs: {app.kubernetes.io/name: calibserve}
    includeSelectors: true
images:
  # To use your registry, add its name for the image, as in newName: registry.example.com/calibserve.
  - {name: calibserve, newTag: 0.2.0}
