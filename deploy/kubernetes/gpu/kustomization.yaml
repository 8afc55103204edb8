apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  # The base may already have moved the image to your registry, so this pattern matches it under any name.
  - {name: ".*", newTag: 0.2.0-cu130}
patches:
  - path: deployment.yaml
  - path: autoscaler.yaml
