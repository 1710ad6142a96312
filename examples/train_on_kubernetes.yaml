# Trains on four pods, which return to the running job when they are restarted.
# No real cluster has run this. It is checked against the schema, and rehearsed in namespaces.
#
# Build an image with this package and your script, put its name below, and run:
#   kubectl create secret generic gossip --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f examples/train_on_kubernetes.yaml
# To watch the job:
#   kubectl exec deploy/gossip-store -- bluefog status tcp://gossip-store:29500

apiVersion: batch/v1
kind: Job
metadata:
  name: gossip
spec:
  completionMode: Indexed
  completions: 4  # Change parallelism and BLUEFOG_WORLD_SIZE together with this.
  parallelism: 4
  backoffLimit: 100
  podReplacementPolicy: Failed
  successPolicy:  # The ranks end together, so a pod that is down then must not start again.
    rules:
      - succeededCount: 1
  podFailurePolicy:  # After SIGTERM on any pod, all ranks save and ask for another run.
    rules:
      - action: Ignore
        onExitCodes: {operator: In, values: [75]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: registry.example.com/your-image
          command: [python, examples/save_and_resume.py, --folder, /checkpoints]
          env:
            - name: BLUEFOG_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: BLUEFOG_WORLD_SIZE, value: "4"}
            - {name: BLUEFOG_RENDEZVOUS, value: "tcp://gossip-store:29500"}
            - {name: BLUEFOG_ON_FAILURE, value: continue}
            - {name: BLUEFOG_FAILURE_TIMEOUT, value: "10"}
            - {name: BLUEFOG_ALWAYS_ENCRYPT, value: "1"}  # On a trusted network, 0 allows NCCL.
            - {name: OMP_NUM_THREADS, value: "1"}
            - name: BLUEFOG_SECRET
              valueFrom:
                secretKeyRef: {name: gossip, key: secret}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: gossip-checkpoints}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gossip-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
---
# The ranks find each other in this store. If it is restarted, they write its contents back.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gossip-store
spec:
  strategy: {type: Recreate}  # There must never be two.
  selector:
    matchLabels: {app: gossip-store}
  template:
    metadata:
      labels: {app: gossip-store}
    spec:
      containers:
        - name: store
          image: registry.example.com/your-image
          command: [bluefog, store, "tcp://gossip-store:29500"]
          env:
            - name: BLUEFOG_SECRET
              valueFrom:
                secretKeyRef: {name: gossip, key: secret}
---
apiVersion: v1
kind: Service
metadata:
  name: gossip-store
spec:
  selector: {app: gossip-store}
  ports:
    - port: 29500
