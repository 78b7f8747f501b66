# What a container needs of an A2 or A3 host, in place of `privileged`.
# DEVICE_0 and so on are the host's numbers for the engine's devices; rollout.sh sets them for each replica.
services:
  devices-1:
    devices: [/dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc, "/dev/davinci${DEVICE_0:-0}"]
    volumes:
      - /usr/local/dcmi:/usr/local/dcmi:ro
      - ${NPU_SMI:-/usr/local/bin/npu-smi}:/usr/local/bin/npu-smi:ro
      - /usr/local/Ascend/driver:/usr/local/Ascend/driver:ro
      - /etc/ascend_install.info:/etc/ascend_install.info:ro
  devices-2:
    extends: devices-1
    devices:
      - /dev/davinci${DEVICE_1:-1}
  devices-4:
    extends: devices-2
    devices:
      - /dev/davinci${DEVICE_2:-2}
      - /dev/davinci${DEVICE_3:-3}
  devices-8:
    extends: devices-4
    devices:
      - /dev/davinci${DEVICE_4:-4}
      - /dev/davinci${DEVICE_5:-5}
      - /dev/davinci${DEVICE_6:-6}
      - /dev/davinci${DEVICE_7:-7}
  devices-16:
    extends: devices-8
    devices:
      - /dev/davinci8
      - /dev/davinci9
      - /dev/davinci10
      - /dev/davinci11
      - /dev/davinci12
      - /dev/davinci13
      - /dev/davinci14
      - /dev/davinci15
