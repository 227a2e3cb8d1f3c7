apiVersion: v2
name: refloat
description: ML pipelines that fail fast, retry what can pass, and resume
version: 0.1.0
appVersion: 0.1.0
