apiVersion: v2
name: lockstep
description: A Lockstep coordinator and its workers
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
