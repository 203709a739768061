# MNIST on two pods. Each runs a worker and a server, and pod 0 also the scheduler.
# For another size, change completions, parallelism and dist.workers together.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mnist-cluster
spec:
  # Only pod 0 writes the run, but a Job mounts the same volumes in all its pods.
  accessModes: [ReadWriteMany]
  storageClassName: shared
  resources:
    requests: {storage: 20Gi}
---
# Gives pod N the name mnist-cluster-N.mnist-cluster.
apiVersion: v1
kind: Service
metadata:
  name: mnist-cluster
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: mnist-cluster}
---
# MXNet's transport has no authentication, and uses any free port. Only the job's own pods may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mnist-cluster
spec:
  podSelector:
    matchLabels: {app: mnist-cluster}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: mnist-cluster}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mnist-cluster
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # When one pod dies, the others exit with 75, and all are replaced.
  backoffLimitPerIndex: 10
  maxFailedIndexes: 0
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # A drained or preempted node does not count as a failure.
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # 1 is an error that would only happen again, such as a wrong key or a diverged run.
      - action: FailJob
        onExitCodes: {containerName: train, operator: In, values: [1]}
  template:
    metadata:
      labels: {app: mnist-cluster}
    spec:
      subdomain: mnist-cluster
      restartPolicy: Never
      # On SIGTERM the run finishes its step and saves.
      terminationGracePeriodSeconds: 120
      # Python is then not process 1, which would ignore SIGTERM until training has begun.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: symbol-zoo:cpu
          workingDir: /work
          command: [python, -m, train]
          args:
            - model=mlp
            - data=mnist
            - epochs=3
            - batch_size=256
            - dist=cluster
            - dist.workers=2
            - dist.address=mnist-cluster-0.mnist-cluster:9091
            - run_dir=runs/mnist-cluster
            - resume=true
          env:
            - {name: ZOO_HOME, value: cache}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: mnist-cluster}
        - name: tmp
          emptyDir: {}
        # NCCL joins GPUs through it, and needs more than the default of 64 MB.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
