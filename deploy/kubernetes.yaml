# One server on two A2 cards. docs/containers.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ascend-overlay
spec:
  replicas: 1
  strategy:
    type: Recreate  # a rolling update would wait for cards that the old pod holds
  selector:
    matchLabels:
      app: ascend-overlay
  template:
    metadata:
      labels:
        app: ascend-overlay
    spec:
      # Else a service named vllm or ascend-overlay would set VLLM_PORT or ASCEND_OVERLAY_PORT,
      # and either stops the server.
      enableServiceLinks: false
      containers:
        - name: vllm
          image: ascend-overlay:a2
          # Not `command`, which would replace the entry point that sets CANN's variables.
          args:
            - vllm
            - serve
            - /models/Qwen3-32B
            - --served-model-name=Qwen3-32B
            - --tensor-parallel-size=2
            - --max-model-len=32768
            - --max-num-seqs=32
            - --port=8000
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "8"
              memory: 64Gi
            limits:
              memory: 64Gi
              huawei.com/Ascend910: 2
          # Up to 30 minutes to load the weights and try the kernels.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
            - {name: install-info, mountPath: /etc/ascend_install.info, readOnly: true}
            - {name: dcmi, mountPath: /usr/local/dcmi, readOnly: true}
            - {name: npu-smi, mountPath: /usr/local/bin/npu-smi, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: shm  # vLLM's processes talk through it, and the default 64 MiB is too small
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: driver
          hostPath: {path: /usr/local/Ascend/driver, type: Directory}
        - name: install-info
          hostPath: {path: /etc/ascend_install.info, type: File}
        - name: dcmi
          hostPath: {path: /usr/local/dcmi, type: Directory}
        - name: npu-smi
          hostPath: {path: /usr/local/bin/npu-smi, type: File}
---
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector:
    app: ascend-overlay
  ports:
    - name: http
      port: 8000
      targetPort: http
