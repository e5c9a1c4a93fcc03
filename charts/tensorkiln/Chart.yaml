apiVersion: v2
name: tensorkiln
description: API replicas and compile workers, on your PostgreSQL and your S3 bucket
version: 0.1.0
kubeVersion: ">=1.27.0-0"
