workloads: [chat]
workload:
  depths: [0, 4096, 8192]
  concurrency: [1, 4]
  cached_depths: [8192]
quality:
  needle_lengths: [1024, 8192, max]
  decoys: 2
log:
  forbid: ["does not yet support"]
