# MNIST in one pod, on one GPU. A pod that is replaced continues from the last checkpoint.
# The image symbol-zoo:gpu drives cards from Maxwell to Ada; for newer ones, name symbol-zoo:torch.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mnist-gpu
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 5Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mnist-gpu
spec:
  backoffLimit: 3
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
    spec:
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
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: train
          image: symbol-zoo:gpu
          workingDir: /work
          command: [python, -m, train]
          args:
            - model=lenet
            - data=mnist
            - gpus=1
            - run_dir=runs/mnist-gpu
            - resume=true
          env:
            - {name: ZOO_HOME, value: cache}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {cpu: "2", memory: 8Gi, nvidia.com/gpu: 1}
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
          persistentVolumeClaim: {claimName: mnist-gpu}
        - name: tmp
          emptyDir: {}
        # NCCL joins GPUs through it, and needs more than the default of 64 MB.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
