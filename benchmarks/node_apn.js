// A plain send loop on @parse/node-apn. Reads its config as JSON from stdin, and prints the CPU and elapsed seconds.
const apn = require("@parse/node-apn");
const config = JSON.parse(require("fs").readFileSync(0, "utf8"));
const provider = new apn.Provider(config.options);

async function sendAll(count) {
  let nextNumber = 0;
  const runWorker = async () => {
    while (nextNumber < count) {
      const number = nextNumber++;
      const notification = new apn.Notification({
        topic: config.topic,
        pushType: "alert",
        alert: { title: `Hi Name ${number}`, body: config.body },
        payload: { link: config.link },
      });
      const { failed } = await provider.send(notification, number.toString(16).padStart(64, "0"));
      if (failed.length) throw new Error(JSON.stringify(failed));
    }
  };
  await Promise.all(Array.from({ length: config.concurrency }, runWorker));
}

(async () => {
  await sendAll(5000); // warm-up for the JIT compiler
  const initialCpu = process.cpuUsage();
  const startedAt = performance.now();
  await sendAll(config.count);
  const { user, system } = process.cpuUsage(initialCpu);
  console.log(JSON.stringify({ cpu: (user + system) / 1e6, seconds: (performance.now() - startedAt) / 1e3 }));
  process.exit(0);
})();
