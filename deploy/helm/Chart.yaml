apiVersion: v2
name: longcat-ascend
description: LongCat-Flash-Lite-Sparse on Ascend NPUs
version: 0.1.0
appVersion: 0.1.0
