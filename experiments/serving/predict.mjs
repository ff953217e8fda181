// Score one flight from Node.js: npm install onnxruntime-node && node predict.mjs late.onnx
import ort from "onnxruntime-node";

const session = await ort.InferenceSession.create(process.argv[2]);
const row = {
  date: "2013-01-02", hour: 8, carrier: "UA", flight: "UA1545",
  tailnum: "N14228", origin: "EWR", dest: "IAH",
};
const column = (value) => new ort.Tensor(typeof value === "number" ? "float64" : "string", [value]);
const feeds = Object.fromEntries(session.inputNames.map((name) => [name, column(row[name])]));
const { probability } = await session.run(feeds);
console.log(probability.data[0]);
