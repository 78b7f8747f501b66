apiVersion: v2
name: longcat-ascend
description: LongCat-Flash-Lite-Sparse on Ascend NPUs
version: 0.2.0
appVersion: 0.2.0
