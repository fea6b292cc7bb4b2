# One run on a cluster of its own, for KubeRay 1.6 or later:
#   kubectl apply -f docker/volume.yaml -f docker/rayjob.yaml
# First push the CUDA image and name it below. Deleting the job and applying it again resumes the
# run, because its folder is on that volume.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: parley
spec:
  entrypoint: parley train sentiment run.dir=/shared/runs/sentiment run.wait_for_nodes=600
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  backoffLimit: 2 # After the head is lost, a new cluster resumes from the last checkpoint.
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true # Workers are added, up to maxReplicas, as roles wait for room.
    # KubeRay keeps a random token in a Secret, and gives it to every container.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template:
        spec:
          securityContext: &user {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
          containers:
            - name: head
              image: &image registry.example.com/parley:cuda
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: parley-shared}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
