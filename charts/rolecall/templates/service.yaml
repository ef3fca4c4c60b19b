# For scraping. Its EndpointSlices also tell each proxy its zone, and which peers Kubernetes has given up.
apiVersion: v1
kind: Service
metadata: {{- include "rolecall.metadata" . | nindent 2 }}
spec:
  selector: {{- include "rolecall.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 9180, targetPort: admin}
