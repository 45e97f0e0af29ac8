// node secrets.mjs PORT: answers each connection with a number drawn at the start, then new ones.
import { randomBytes, randomInt, randomUUID, webcrypto } from "node:crypto";
import { createServer } from "node:net";
import { createContext, runInContext, runInNewContext } from "node:vm";

const born = randomBytes(8).toString("hex");
const context = createContext();
const draw = () => [
  randomUUID(),
  webcrypto.randomUUID(),
  randomInt(2 ** 47),
  randomBytes(16).toString("hex"),
  Math.random(),
  runInContext("Math.random()", context),
  runInNewContext("Math.random()"),
];
draw();
createServer((client) => {
  client.on("error", () => {});
  client.end([`${born}:${process.env.NODE_OPTIONS}`, ...draw()].join(" "));
}).listen(process.argv[2], "127.0.0.1");
