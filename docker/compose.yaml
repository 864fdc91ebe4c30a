# docker compose -f docker/compose.yaml run --rm train key=value...
name: blockdraft

x-shared: &shared
  image: blockdraft
  build: {context: .., dockerfile: docker/Dockerfile}
  init: true
  stop_grace_period: 6m  # longer than RAY_JOB_STOP_WAIT_TIME_S, so that a stopped job can finish its checkpoint

services:
  head:
    <<: *shared
    command: [head]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    shm_size: ${SHM_GB:-24}gb  # above STORE_GB: SGLang and NCCL use shared memory too
    ulimits:
      memlock: -1  # for pinned memory and NCCL
      stack: 67108864
    environment:
      STORE_GB: ${STORE_GB:-16}
      DASHBOARD_HOST: 0.0.0.0  # inside the container, so that the port below can be published
      RAY_JOB_STOP_WAIT_TIME_S: "300"
      RUN_AS_OWNER_OF: /run/compose.yaml  # so that outputs, private ones too, are yours on the host
      WANDB_API_KEY:
      HF_TOKEN:
    ports:
      - 127.0.0.1:8265:8265
    volumes:
      - token:/run/ray
      - ./compose.yaml:/run/compose.yaml:ro
      - cache:/cache
      - ${OUTPUTS:-../outputs}:/workspace/outputs
      - ${DATA:-../data}:/workspace/data:ro
    healthcheck:
      test: [CMD, /opt/blockdraft/docker/entry.sh, ready]
      interval: 10s
      timeout: 30s
      retries: 30

  train: &submitter
    <<: *shared
    entrypoint: [/opt/blockdraft/docker/entry.sh, submit, train]
    command: [experiment=demo, target.engine=sglang]
    network_mode: service:head
    depends_on:
      head: {condition: service_healthy}
    volumes:
      - token:/run/ray:ro

  # Any other command: docker compose -f docker/compose.yaml run --rm job regenerate key=value...
  job:
    <<: *submitter
    profiles: [manual]
    entrypoint: [/opt/blockdraft/docker/entry.sh, submit]
    command: [bench]

volumes:
  token:
  cache:
