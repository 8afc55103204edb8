apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: calibserve, newTag: 0.1.0-cu130}
patches:
  - path: deployment.yaml
