apiVersion: v2
name: rolecall
description: Highly available Redis behind one plain address
type: application
version: 0.1.0
appVersion: 0.1.0
# For validation rules in the CRD.
kubeVersion: ">=1.29.0-0"
keywords: [redis, valkey, sentinel, proxy]
