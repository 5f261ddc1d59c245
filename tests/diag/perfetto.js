// Usage: node perfetto.js FOLDER TRACE QUERY...
// Asks Perfetto's trace processor, as built for its web interface, and prints each query's text.
// FOLDER holds that build's engine_bundle.js and trace_processor*.wasm. The messages are those of
// Perfetto's trace_processor.proto.
const fs = require('fs');
const [folder, trace, ...queries] = process.argv.slice(2);

function varint(value) {
  return value < 128 ? [value] : [(value % 128) + 128, ...varint(Math.floor(value / 128))];
}

function nested(number, bytes) {
  return Buffer.concat([Buffer.from([...varint(number * 8 + 2), ...varint(bytes.length)]), bytes]);
}

// The last field of that number that has a length.
function field(bytes, number) {
  let at = 0, found;
  const next = () => (bytes[at] < 128 ? bytes[at++] : bytes[at++] - 128 + 128 * next());
  while (bytes && at < bytes.length) {
    const key = next(), size = next();
    if (key % 8 === 2) at += size;
    if (key === number * 8 + 2) found = bytes.subarray(at - size, at);
  }
  return found;
}

let replies = [];
const port = {postMessage: (bytes) => replies.push(Buffer.from(bytes))};

function call(method, argument = Buffer.alloc(0)) {
  replies = [];
  port.onmessage({data: nested(1, Buffer.concat([Buffer.from([2 * 8, method]), argument]))});
  return field(Buffer.concat(replies), 1);
}

function ask() {
  globalThis.onmessage({data: port});
  call(1, nested(101, fs.readFileSync(trace)));
  call(2);
  for (const query of queries) {
    const result = field(call(3, nested(103, nested(1, Buffer.from(query)))), 203);
    if (field(result, 2)?.length) throw new Error(field(result, 2).toString());
    console.log(field(field(result, 3), 5).toString().replaceAll('\0', ''));
  }
}

// It expects a browser's worker, and has started once the promise of its module is kept.
globalThis.self = globalThis;
globalThis.location = {href: 'file:///'};
globalThis.WorkerGlobalScope = globalThis.importScripts = () => {};
globalThis.XMLHttpRequest = class {
  open(_, name) { this.response = fs.readFileSync(`${folder}/${name}`); }
  send() {}
};
const bundle = fs.readFileSync(`${folder}/engine_bundle.js`, 'utf8');
new Function('process', bundle)(undefined);
setTimeout(ask);
