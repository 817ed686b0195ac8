# One keyvm node on every host that has client.hcl. See docs/cluster.md.

variable "command" {
  description = "keyvm, installed with the cluster extra"
  default     = "/opt/keyvm/bin/keyvm"
}

variable "user" {
  description = "Whom `keyvm setup --user` prepared the host for"
  default     = "keyvm"
}

variable "home" {
  default = "/var/lib/keyvm"
}

variable "flags" {
  description = "Such as --allow-plain-http, behind a load balancer that ends TLS"
  type        = list(string)
  default     = []
}

job "keyvm" {
  type      = "system"
  node_pool = "all"

  constraint {
    attribute = "${meta.keyvm}"
    value     = "true"
  }

  # A node that stops moves its workspaces to the others.
  update {
    max_parallel = 1
    stagger      = "30s"
  }

  group "node" {
    network {
      port "nodes" {
        static = 7420
      }
    }

    # A node that the cluster has given up exits, and joins again as a new one.
    restart {
      attempts = 30
      interval = "2m"
      delay    = "2s"
      mode     = "delay"
    }

    task "node" {
      driver = "raw_exec"
      user   = var.user

      config {
        command = var.command
        args    = concat(["cluster", "node"], var.flags)
      }

      env {
        KEYVM_HOME         = var.home
        KEYVM_NODE_ADDRESS = "${NOMAD_ADDR_nodes}"
      }

      # Every other setting, from `nomad var put nomad/jobs/keyvm NAME=VALUE ...`.
      template {
        destination = "secrets/settings"
        env         = true
        data        = <<-END
          {{ with nomadVar "nomad/jobs/keyvm" }}{{ range .Tuples }}{{ .K }}={{ .V | toJSON }}
          {{ end }}{{ end }}
        END
      }

      # Machines run under this task, and their own allocations set their memory aside.
      resources {
        cpu        = 500
        memory     = 512
        memory_max = -1
      }

      kill_signal  = "SIGTERM"
      kill_timeout = "10m"
    }
  }
}
