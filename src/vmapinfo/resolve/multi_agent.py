AGENT_NETWORKS = "agent_networks"
