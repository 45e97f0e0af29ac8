// Runs before the program in each thread of Node.js, while an engine is prepared for a snapshot.
//
// Node keeps random bytes in advance for randomUUID() and randomInt(), and V8 has a generator of
// its own for Math.random(). Neither notices a fork. So this script keeps a block of memory with a
// marker, which ray_ckpt/randomness/node.py finds, and which each restored copy gets new bytes in.
"use strict";

const crypto = require("node:crypto");

const MARKER = [0x2d796172, 0x74706b63, 0x646f6e20, 0x736a2e65]; // "ray-ckpt node.js"
const STATE = 4; // four words for Math.random()
const COPY = 8; // two words that differ in each copy
const POOLS = 10; // for each pool, the three words of a needle; see native/needle.h
const MOST_POOLS = 16;
const block = new Int32Array(new ArrayBuffer(4 * (POOLS + 3 * MOST_POOLS)));
crypto.randomFillSync(block, 0, POOLS);
block.set(MARKER);

function hideOurOption() {
  const options = process.env.NODE_OPTIONS ?? "";
  const ours = `--require=${__filename}`;
  if (options === ours) {
    delete process.env.NODE_OPTIONS;
  } else if (options.startsWith(`${ours} `)) {
    process.env.NODE_OPTIONS = options.slice(ours.length + 1);
  }
}

const { randomInt, randomUUID } = crypto;
let emptiedIn = block.slice(COPY, POOLS);

// Node refills a cache from OpenSSL once it is used up. These counts are the caches' sizes.
function emptyCachesInNewCopy() {
  if (emptiedIn[0] === block[COPY] && emptiedIn[1] === block[COPY + 1]) return;
  emptiedIn = block.slice(COPY, POOLS);
  for (let count = 0; count < 128; count++) randomUUID();
  for (let count = 0; count < 1024; count++) randomInt(2);
}

function withEmptiedCaches(original, receiver, parameters) {
  emptyCachesInNewCopy();
  return Reflect.apply(original, receiver, parameters);
}

// These packages fill a large pool once, and cut many identifiers from it.
const POOLING_PACKAGE = /node_modules\/(nanoid|uuid)\//;
const SMALLEST_POOL = 256;
const inOriginal = block.slice(COPY, POOLS);
const places = new WeakMap();
let poolCount = 0;

function withNotedPool(fill, receiver, parameters) {
  const result = Reflect.apply(fill, receiver, parameters);
  const [pool] = parameters;
  const isCopy = inOriginal[0] !== block[COPY] || inOriginal[1] !== block[COPY + 1];
  if (isCopy || !ArrayBuffer.isView(pool) || pool.byteLength < SMALLEST_POOL) return result;
  if (!places.has(pool)) {
    const isPool = POOLING_PACKAGE.test(String(new Error().stack).split("\n")[2]);
    places.set(pool, isPool ? POOLS + 3 * (poolCount++ % MOST_POOLS) : null);
  }
  const place = places.get(pool);
  if (place === null) return result;
  const bytes = Buffer.from(pool.buffer, pool.byteOffset, pool.byteLength);
  const hash = bytes.reduce((sum, byte) => Math.imul(sum ^ byte, 0x01000193), 0x811c9dc5);
  block.set([bytes.readInt32LE(0), bytes.length, hash], place);
  return result;
}

function wrap(owner, name, apply) {
  const property = Object.getOwnPropertyDescriptor(owner, name);
  if (typeof property?.value !== "function") return;
  Object.defineProperty(owner, name, { ...property, value: new Proxy(property.value, { apply }) });
}

function rotate(word, bits) {
  return (word << bits) | (word >>> (32 - bits));
}

// The xoshiro128** generator.
function nextWord() {
  const result = Math.imul(rotate(Math.imul(block[STATE + 1], 5), 7), 9);
  const shifted = block[STATE + 1] << 9;
  block[STATE + 2] ^= block[STATE];
  block[STATE + 3] ^= block[STATE + 1];
  block[STATE + 1] ^= block[STATE + 2];
  block[STATE] ^= block[STATE + 3];
  block[STATE + 2] ^= shifted;
  block[STATE + 3] = rotate(block[STATE + 3], 11);
  return result;
}

function random() {
  return ((nextWord() >>> 5) * 2 ** 26 + (nextWord() >>> 6)) / 2 ** 53;
}

// Each context of the `vm` module has a Math of its own. The script that replaces its generator
// keeps ours in a closure, so that the context gets no reference to anything outside it.
const { Script, runInContext } = require("node:vm");
const REPLACE_RANDOM = `(next) => {
  if (String(globalThis.Math?.random).includes("[native code]")) Math.random = () => next();
}`;
const preparedContexts = new WeakSet();

function inPreparedContext(run, script, parameters) {
  const [context] = parameters;
  if (Object(context) === context && !preparedContexts.has(context)) {
    preparedContexts.add(context);
    runInContext(REPLACE_RANDOM, context)(random);
  }
  return Reflect.apply(run, script, parameters);
}

hideOurOption();
const webCrypto = Object.getPrototypeOf(crypto.webcrypto);
wrap(crypto, "randomInt", withEmptiedCaches);
wrap(crypto, "randomUUID", withEmptiedCaches);
wrap(crypto, "randomUUIDv7", withEmptiedCaches);
wrap(webCrypto, "randomUUID", withEmptiedCaches);
wrap(crypto, "randomFillSync", withNotedPool);
wrap(webCrypto, "getRandomValues", withNotedPool);
if (!process.execArgv.some((option) => /^--random[-_]seed/.test(option))) {
  Math.random = random;
  wrap(Script.prototype, "runInContext", inPreparedContext);
}
