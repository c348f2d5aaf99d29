#!/bin/busybox sh
# The guest's init: loads the drivers, mounts the host's root, and runs the command that run.sh wrote.
set -e
/bin/busybox --install -s /bin

for module in /modules/*; do
  case $module in
    # Two cameras, each with a capture, an output and a metadata node. Input 0 is a webcam; input 1 is HDMI, which can
    # loop back the output node. The third camera has only a capture node, with the multi-planar API.
    *vivid*) insmod "$module" n_devs=3 node_types=0x20101,0x20101,1 multiplanar=1,1,2 \
      num_inputs=2,2,1 input_types=0xc,0xc,0 num_outputs=1,1 output_types=1,1 ;;
    *) insmod "$module" ;;
  esac
done

state=$(cat /state_directory)
options=trans=virtio,version=9p2000.L,msize=512000
mkdir /host
mount -t 9p -o "$options,cache=loose,ro" root /host
mount -t 9p -o "$options,cache=loose" state "/host$state"
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mount -t tmpfs tmpfs /host/run
chroot /host /bin/bash "$state/command.sh"
sync
reboot -f
