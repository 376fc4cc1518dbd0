# A sweep on Kubernetes, with KubeRay 1.6 or later: two nodes of four GPUs, removed when the sweep ends.
#
#   kubectl apply -f cluster/rayjob.yaml
#   kubectl logs -f job/scaling-sweep
#
# Build cluster/Dockerfile, push it, and name it below. The results stay on the volume: delete the RayJob and apply
# this again to resume. To read them from anywhere, make --output an s3:// or gs:// URI instead.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: scaling-sweep
spec:
  entrypoint: orchestrator run /sweep/sweep.yaml --output /results/scaling-sweep
  shutdownAfterJobFinishes: true
  # Time for `orchestrator fetch`, through `kubectl port-forward`. The GPUs are held until it has passed.
  ttlSecondsAfterFinished: 600
  activeDeadlineSeconds: 7200
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # No trial lands beside the driver.
      template:
        spec:
          securityContext:
            fsGroup: 1000
          containers:
            - name: ray-head
              image: scaling-orchestrator:latest
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: sweep, mountPath: /sweep}
                - {name: results, mountPath: /results}
          volumes:
            - name: sweep
              configMap: {name: scaling-sweep}
            - name: results
              persistentVolumeClaim: {claimName: scaling-results}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata:
            labels: {scaling-sweep: worker}
          spec:
            # A Ray node is a pod. Two pods on one machine would be measured as two nodes, with no network between.
            affinity:
              podAntiAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  - topologyKey: kubernetes.io/hostname
                    labelSelector:
                      matchLabels: {scaling-sweep: worker}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: scaling-orchestrator:latest
                resources:
                  limits: {cpu: "32", memory: 128Gi, nvidia.com/gpu: "4"}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: scaling-sweep
data:
  # Your own job.py can stand beside it, as a second entry.
  sweep.yaml: |
    workload: resnet
    model_size: 64
    params: {depth: 50, image_size: 224}
    gpus: [1, 2, 4, 8]
    batch_per_worker: [16, 64]
    budget: 1h
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: scaling-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 5Gi}
