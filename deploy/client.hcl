# For the Nomad agent of every host that runs keyvm, beside your own settings.

client {
  enabled = true

  # keyvm.nomad.hcl runs where this is set.
  meta {
    keyvm = "true"
  }

  # The time that a node has to move its workspaces away.
  max_kill_timeout = "10m"

  # Nomad would otherwise probe each cloud's metadata address at its start.
  options = {
    "fingerprint.denylist" = "env_aws,env_azure,env_digitalocean,env_gce"
  }
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}

# A node watches each of its allocations over a connection of its own.
limits {
  http_max_conns_per_client = 0
}

disable_update_check = true

consul {
  auto_advertise   = false
  client_auto_join = false
  server_auto_join = false
}
