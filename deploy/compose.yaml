# docker compose -f deploy/compose.yaml up         on the CPU
# docker compose -f deploy/compose.yaml up cuda    on NVIDIA GPUs, with driver 580 or later
name: duolane

x-server: &server
  command: [serve, --demo, --strict-hosts]
  environment:
    # For trying it out on loopback. For anything else, use DUOLANE_API_KEYS.
    DUOLANE_NO_AUTH: "true"
  ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
  volumes: ["data:/data"]
  tmpfs: ["/tmp:exec"]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  restart: unless-stopped

services:
  cpu:
    <<: *server
    image: duolane:0.1.0
    pull_policy: build
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}

  cuda:
    <<: *server
    profiles: [cuda]
    command: [serve, --demo, --strict-hosts, --cuda=required]
    image: duolane:0.1.0-cuda
    pull_policy: build
    build: {context: .., dockerfile: deploy/Dockerfile, target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  data:
