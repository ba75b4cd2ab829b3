// Node before 22.21 ignores the proxy variables. A sandbox has no other way out, so this only replaces a failure.
const proxy = /^http:\/\/([\d.]+):(\d+)\/?$/.exec(process.env.https_proxy || "");
if (proxy && !process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
  const net = require("net"), tls = require("tls"), { Duplex } = require("stream"), direct = tls.connect;
  const own = (process.env.no_proxy || "").split(",");
  tls.connect = function (...given) {
    const [port, name] = typeof given[0] === "object" ? [] : given;
    const options = { port, host: typeof name === "string" && name, ...given.find((each) => typeof each === "object") };
    const { host } = options;
    if (!host || own.includes(host) || options.socket || options.path) return direct.apply(this, given);
    const raw = net.connect(+proxy[2], proxy[1]), place = `${net.isIPv6(host) ? `[${host}]` : host}:${options.port}`;
    let head = "", open = false, held;
    const tunnel = new Duplex({
      read: () => raw.resume(),
      write: (data, _, done) => (open ? raw.write(data, done) : (held = [data, done])),
      final: (done) => raw.end(done),
      destroy: (error, done) => (raw.destroy(), done()),
    });
    const secure = direct({ ...options, socket: tunnel }, given.find((each) => typeof each === "function"));
    raw.write(`CONNECT ${place} HTTP/1.1\r\nHost: ${place}\r\n\r\n`);
    raw.on("data", (data) => {
      if (open) return tunnel.push(data) || raw.pause();
      if (!(head += data).includes("\r\n\r\n")) return;
      if (!(open = head.startsWith("HTTP/1.1 200"))) return secure.destroy(new Error(head.slice(9).split("\r")[0]));
      if (held) raw.write(...held);
    });
    raw.on("end", () => tunnel.push(null)).on("error", (error) => secure.destroy(error));
    secure.on("close", () => raw.destroy());
    for (const verb of ["ref", "unref"]) secure[verb] = () => (raw[verb](), secure);
    return secure;
  };
}
