apiVersion: v2
name: serve-gateway
description: Independent gateway pods in front of a Ray Serve cluster
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.29.0-0"
