# kubectl apply -k serving
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes.yaml
images:
  - name: tftrt-ext-serving
    newName: registry.example.com/tftrt-ext-serving # Where you pushed it.
# The map's name gets a hash of its content, so a changed file restarts the replicas.
configMapGenerator:
  - name: tftrt-serving
    files:
      - batching.config
      - monitoring.config
