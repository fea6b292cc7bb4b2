# The volume that holds the runs of rayjob.yaml. Give it a storage class that many nodes can mount.
# It has a file of its own so that `kubectl delete -f docker/rayjob.yaml` leaves the runs alone.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: parley-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
