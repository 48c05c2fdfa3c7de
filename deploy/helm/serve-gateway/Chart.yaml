apiVersion: v2
name: serve-gateway
description: Independent gateway pods in front of a Ray Serve cluster
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.29.0-0"
