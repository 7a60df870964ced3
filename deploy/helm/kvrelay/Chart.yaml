apiVersion: v2
name: kvrelay
description: An LLM inference cluster with routers, a prefill pool and a decode pool, each sized by itself.
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
keywords: [llm, inference, nixl, rdma]
